"""What both decorators share: settings, the queue, admission, tasks and statistics."""
