#!/bin/bash
exec /srv/logs/bin/f36b5f03653d58ff98772521f40afad7 make --exact --nocapture --include-ignored sendoff-role supervisor /srv/logs dcv1ppycpk dcv1pqr1mh 0 batches/dcv1pqr1mh/job.sh
