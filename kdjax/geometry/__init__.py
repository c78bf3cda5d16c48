"""Where rows lie, and what neighbours say of one another. Method "auto" and budgets use it."""
