# The demo: scikit-learn's digits at 16 pixels. Its settings are the defaults of the schema.
data: {name: digits}
