"""The tasks of the CfC paper (Hasani et al. 2022), and what their scripts share."""
