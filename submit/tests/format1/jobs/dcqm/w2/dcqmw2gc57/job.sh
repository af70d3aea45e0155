#!/bin/bash
exec /srv/logs/bin/27b0074d6894606c5b82a96b37fbd3f8 make --exact --nocapture --include-ignored sendoff-role supervisor /srv/logs dcqmw2gc57 job 0 job.sh
