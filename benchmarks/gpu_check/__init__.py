"""`make gpu-check`: as much as one short run on a GPU can show, the riskiest first."""
