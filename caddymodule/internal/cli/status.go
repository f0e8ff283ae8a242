package cli

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/caddyetcd/caddy-etcd/caddymodule/internal/cluster"
)

// A StatusReport is the answer of GET /etcd/status and POST /etcd/promote.
type StatusReport struct {
	Clusters map[string]cluster.Status `json:"clusters"`
}

func runStatus(c adminClient) error {
	report, err := ask[StatusReport](c, http.MethodGet, "/etcd/status", c.query())
	if err == nil {
		err = show(c, report, StatusReport.table)
	}
	if err != nil || !c.Bool("check") {
		return err
	}
	if len(report.Clusters) == 0 {
		return errors.New("no etcd cluster is configured")
	}
	for name, s := range report.Clusters {
		if !s.Ready {
			return fmt.Errorf("etcd %q is not ready", name)
		}
	}
	return nil
}

func runPromote(c adminClient) error {
	return askAndShow(c, http.MethodPost, "/etcd/promote", c.query("replace"), StatusReport.table)
}

func (r StatusReport) table() string {
	var summary, members, faults strings.Builder
	for _, name := range slices.Sorted(maps.Keys(r.Clusters)) {
		s := r.Clusters[name]
		fmt.Fprintf(&summary, "%s\t%t\t%s\t%d\t%d\t%d\t%d\t%d\t%d\t%d\t%t\t%s\n", name, s.Ready, s.Role,
			s.Revision, s.UpstreamRevision-s.Revision, s.CompactRevision, s.Watches, s.CatchingUp, s.Streams, s.Leases, s.Auth, cell(s.Alarms...))
		if s.MirrorPrefix != "" {
			fmt.Fprintf(&faults, "\n%s mirrors only the keys under %s\n", name, cell(s.MirrorPrefix))
		}
		if s.CompactRevision < s.UpstreamCompactRevision {
			fmt.Fprintf(&faults, "\n%s serves watches from revision %d, and etcd from %d\n", name, max(1, s.CompactRevision), s.UpstreamCompactRevision)
		}
		if !s.Ready {
			fmt.Fprintf(&faults, "\n%s is not ready: %s\n", name, printable(s.Reason))
		}
		for _, m := range s.Members {
			size := "-"
			if m.DBSize > 0 {
				size = fmt.Sprintf("%s (%d%% used)", sizeCell(m.DBSize), 100*m.DBSizeInUse/m.DBSize)
			}
			fmt.Fprintf(&members, "%s\t%s\t%s\t%s\t%t\t%t\t%t\t%t\t%s\t%s\t%s\n", name, cell(m.Name), m.ID, cell(m.ClientURLs...),
				m.Learner, m.Current, m.Healthy, m.Leader, cell(m.Version), size, cell(m.Alarms...))
			if m.Reason != "" {
				fmt.Fprintf(&faults, "\nmember %s of %s is not healthy: %s\n", printable(cmp.Or(m.Name, m.ID)), name, printable(m.Reason))
			}
		}
	}
	return align("CLUSTER\tREADY\tROLE\tREVISION\tLAG\tCOMPACTED\tWATCHES\tCATCHING UP\tSTREAMS\tLEASES\tAUTH\tALARMS\n" + summary.String() +
		"\nCLUSTER\tMEMBER\tID\tCLIENT URLS\tLEARNER\tIN USE\tHEALTHY\tLEADER\tVERSION\tDB SIZE\tALARMS\n" + members.String() + faults.String())
}
