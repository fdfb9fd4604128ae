#![no_main]

rouse_fuzz::fuzz!(CACHE_ENTRIES);
