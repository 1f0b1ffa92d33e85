"""Records a function's ops (`recorder`), and detects when the record is out of date (`guards`)."""
