"""What a site does to a reply before it leaves: noise, masks, its own policy, and a record of it."""
