package main

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestVerdictClaimsOnlyWhatTheFiguresProve(t *testing.T) {
	whole := func(v float64) figure { return figure{Value: v} }
	capped := func(v float64) figure { return figure{Value: v, Partial: true} }
	total := measure{Grows: true, Target: atMost(0.5, etcd)}
	for name, test := range map[string]struct {
		measure      measure
		ours, theirs figure
		want         verdict
	}{
		"at the limit":             {total, whole(5), whole(10), holds},
		"over the limit":           {total, whole(6), whole(10), missed},
		"under a lower bound":      {total, whole(5), capped(10), holds},
		"over a lower bound":       {total, whole(6), capped(10), unknown},
		"proxy capped":             {total, capped(1), whole(10), unknown},
		"peer not measured":        {total, whole(1), figure{}, unknown},
		"peer's mean is not full":  {measure{Target: atMost(0.5, etcd)}, whole(1), capped(10), unknown},
		"faster":                   {measure{Target: atLeast(1, etcd)}, whole(11), whole(10), holds},
		"slower":                   {measure{Target: atLeast(1, etcd)}, whole(9), whole(10), missed},
		"within a margin":          {measure{Target: within(2, etcd)}, whole(12), whole(10), holds},
		"over a fixed limit":       {measure{Target: upTo(1)}, whole(2), figure{}, missed},
		"capped over a limit":      {measure{Grows: true, Target: upTo(1)}, capped(2), figure{}, missed},
		"capped under a limit":     {measure{Grows: true, Target: upTo(3)}, capped(2), figure{}, unknown},
		"capped mean over a limit": {measure{Target: upTo(1)}, capped(2), figure{}, unknown},
	} {
		r := row{test.measure, map[peer]figure{proxy: test.ours, etcd: test.theirs}}
		require.Equal(t, test.want, r.verdict(), name)
	}
}
