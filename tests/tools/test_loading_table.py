from tools.loading_table import PAGE, START, with_table


def outcomes(model_type, format, untargeted, targeted):
    job = {"model_type": model_type, "format": format}
    return [job | {"target": None, "outcome": untargeted}, job | {"target": "vllm", "outcome": targeted}]


def test_models_that_fare_alike_share_a_row_and_the_rest_of_the_page_stays():
    results = [
        *outcomes("c", "fp8", "fails", "loads"),
        *outcomes("c", "nf4", "loads wrongly", "refused"),
        *outcomes("a", "fp8", "loads", "loads"),
        *outcomes("b", "fp8", "loads", "loads"),
    ]
    page = with_table(f"Before\n{START}| old |\n\nAfter\n", {"vLLM": results})
    assert page.splitlines()[4:] == [
        "| vLLM | a, b | yes |  |  |  |  |  |  |",
        "| vLLM | c | with target |  |  |  |  |  | **wrong** |",
        "",
        "After",
    ]
    assert page.startswith(f"Before\n{START}| Loader |")


def test_the_manual_has_a_place_for_the_table():
    assert PAGE.read_text().count(START) == 1
