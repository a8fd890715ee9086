"""Arrow's types: the columns that they give, and the conversions between them."""
