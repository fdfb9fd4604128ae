#![no_main]

rouse_fuzz::fuzz!(DIALECTS);
