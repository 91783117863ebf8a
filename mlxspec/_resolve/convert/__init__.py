"""Writing checkpoints: conversion, and adding a head to one that lost it."""
