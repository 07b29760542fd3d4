"""The two experiments of Kool, van Hoof and Welling (2019): translation diversity, and estimation."""
