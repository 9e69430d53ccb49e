"""Reading users' tables, and writing outputs and state that survive a kill."""
