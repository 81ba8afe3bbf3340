"""The configs that ship with QD4V."""
