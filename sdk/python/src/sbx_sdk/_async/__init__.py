"""The client. `generate.py` derives `_sync` from `_async`, so only that is ever edited."""
