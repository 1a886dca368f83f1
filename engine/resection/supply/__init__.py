"""Blood supply: the portal and hepatic trees, their territories, and what a cut disconnects."""
