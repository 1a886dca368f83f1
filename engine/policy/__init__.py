"""Choosing a series and a recipe: the rules, a language model or the user's code, and the guard on their answers."""
