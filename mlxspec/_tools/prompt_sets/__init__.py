"""Reads the files of prompts that `bench` and `train` take, as they are published and as spreadsheets export them."""
