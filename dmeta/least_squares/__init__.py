"""Nonlinear least squares: Levenberg-Marquardt steps, the refinement of `residuals=`, and standard errors."""
