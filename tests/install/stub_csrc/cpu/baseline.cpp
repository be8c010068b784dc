const char* get_baseline_name() { return "baseline"; }
