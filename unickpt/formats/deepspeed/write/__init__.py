"""An ordinary DeepSpeed checkpoint for another layout. DeepSpeed matches by position, so nothing here is guessed."""
