"""Scores a chat model by the share of held-out turns in which its tool calls are valid, and right.

`scoring` picks the turns and counts them; start there. `replies` generates the model's answers.
`call_form` learns from the chat template how the model writes a call, and reads calls in that form.
`judging` tells whether calls are valid and right. `comparison` compares two models' shares, and
needs no torch. The scores go into the scorecard of `metrics.loss`.
"""
