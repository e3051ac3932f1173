"""Scores embedders and rerankers by nDCG@10: how near the top they rank the right documents.

`scoring` has the two metrics; start there. `judgements` reads which documents are right for which
query, and `negatives` finds wrong ones for a reranker where the records give none.
"""
