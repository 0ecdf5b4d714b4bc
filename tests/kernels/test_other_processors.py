from tests.kernels.other_processors import faults


def test_kernels_with_vector_code_compile_for_arm():
    """`make portable` compiles them all."""
    sample = {
        "fp4.decode_nv": ["uint8:1", "uint8:1", "float32:1", "int", "uint16:1"],
        "affine.encode": ["uint16:1", "int", "uint8:1", "uint16:1", "uint16:1", "int32:1"],
    }
    assert faults(sample) == []
