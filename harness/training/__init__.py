"""An engine on one rank, under the judge's eye: what checks are written with."""
