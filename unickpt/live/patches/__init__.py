"""Make the frameworks' own loads go through unickpt."""
