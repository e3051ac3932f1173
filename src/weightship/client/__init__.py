"""What a trainer imports, to record witnesses and to have its checkpoints released.

The package needs neither Prefect nor the rest of the engine. It is also built as the wheel
`weightship-client`, so it uses relative imports, and it must work beside older transformers. Start
at trainer_callback.py.

    trainer_callback.py   `ReleaseCallback`, which sends a Trainer's checkpoints for release
    trigger.py            starts a deployment's run on a Prefect server
    local_releases.py     releases checkpoints on this machine, with no server
    witness/              records what the model in the trainer's memory is

The flows share the rest, which talks to a Prefect server without importing Prefect:

    api.py                a small REST client
    access.py             which server to use, and with which password
    settings.py           reads Prefect's settings
    names.py              the names of flows, states, labels and events
"""
