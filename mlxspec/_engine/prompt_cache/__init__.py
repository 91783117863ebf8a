"""Prompt caching: what is kept between requests, so that no prompt is prefilled twice."""
