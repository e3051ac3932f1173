"""Where bytes come from: local files, folders, the Hub, and the text in them."""
