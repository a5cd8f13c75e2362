"""mxfp6_refine: correct the MXFP6 rounding of each matmul's outlier channels."""
