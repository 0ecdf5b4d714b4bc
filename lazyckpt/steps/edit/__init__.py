"""Steps that edit one model: its dtypes, names, values, layers, vocabulary or config."""
