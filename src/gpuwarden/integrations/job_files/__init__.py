"""Jobs of any scheduler, from the files that its prolog writes."""
