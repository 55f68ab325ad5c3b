"""What a job's steps come to: stages of tasks, each planned from the outcomes of those before it.

A flow is a generator that yields a `Stage` and is sent what it did. It keeps no other state, so the master
can run it again from the start when lost work has come back different.
"""
