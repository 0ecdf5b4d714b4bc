"""`release`: a family of builds from one read of the model, each measured, with their cards.

`variants` says what to make and where, `run` makes and measures it, and `family` keeps the records and the cards.
"""
