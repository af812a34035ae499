"""The watch: it looks, records and reports. It never stops or kills anything."""
