package mirror

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestHistoryIsKeptForItsTimeWithinItsSize(t *testing.T) {
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		s := &Settings{History: time.Duration(1+random.IntN(100)) * time.Minute, HistorySize: 100_000 << random.IntN(8)}
		now, compacted, etcds, compactions := time.Unix(1e9, 0), int64(0), int64(0), 0
		line := timeline{Points: []point{{At: now}}}
		writes := []point{{At: now}}
		for rev := int64(1); rev < 20_000; rev++ {
			now, line.Written = now.Add(time.Duration(random.IntN(2000))*time.Millisecond), line.Written+random.Int64N(1000)
			if writes = append(writes, point{now, rev, line.Written}); random.IntN(100) == 0 {
				etcds = rev
			}
			line.note(now, rev, s)
			target := line.trim(now, compacted, etcds, s)
			require.LessOrEqual(t, target, etcds)
			require.LessOrEqual(t, len(line.Points), timeParts+sizeParts+2)
			age, size := now.Sub(writes[target].At), line.Written-writes[target].Written
			if target > compacted {
				require.True(t, age >= s.History || size > s.HistorySize*3/4, "history of %s and %d bytes is all that is left", age, size)
				compacted, compactions = target, compactions+1
			}
			require.True(t, target == etcds || age < s.History*5/4+10*time.Second && size <= s.HistorySize*17/16, "history of %s and %d bytes is kept", age, size)
		}
		require.Less(t, compactions, 2000)
	}
}
