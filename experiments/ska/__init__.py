"""The Teacher Coordinator paper (Thadajarassiri et al., 2021), with all of its baselines."""
