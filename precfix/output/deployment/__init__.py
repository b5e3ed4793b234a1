"""Write the files that build and deploy a repaired model without precfix."""
