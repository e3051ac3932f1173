"""`verify --server`: checks whether a running server answers like a release. Start at `check`.

When a release is made, and with torch:

    probes       chooses what is asked: passages of text, or texts to embed or rank
    recording    asks the saved model and its base; each export asks its own files
    predecessor  adds the answers of the release in service

The result is `release.evidence`. Later, and without torch:

    asking       puts the same probes to a server, through `client`
    identity     decides whose weights it runs, among `rivals`, by `rule` on their `outputs`
    chats        checks its prompts, and that it stops
    earlier      does all that for a release of version 0.2.0, which holds less

Both end in `findings`.
"""
