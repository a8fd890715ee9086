"""Files, local or remote: finding, reading, writing and caching them. It knows no columns."""
