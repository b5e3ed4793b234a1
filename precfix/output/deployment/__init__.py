"""The files that build and deploy a plan without precfix."""
