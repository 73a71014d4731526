pytest_plugins = ["support.no_skips"]
