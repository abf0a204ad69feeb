"""`tw.crop`, `tw.extend` and `tw.transpose`."""
