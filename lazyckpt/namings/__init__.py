"""Other layouts of the same model: what other programs call each weight, and how they arrange its values.

`naming.py` has the common interface, and `arrangements.py` the invertible operations that the tables are built of.
"""
