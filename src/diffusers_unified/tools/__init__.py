"""What the commands convert, plan and check do."""
