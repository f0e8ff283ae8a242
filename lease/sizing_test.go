package lease

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

// A load is holders that each need one renewal, and an etcd that takes a round trip over each and
// can make so many a second.
type load struct {
	perSecond, capacity int
	roundTrip           time.Duration
}

// run steps a sizer through ten seconds. It returns the most streams, and the longest wait for one.
func (l load) run(t *testing.T) (streams int, wait time.Duration) {
	type sent struct {
		at, due time.Time
		busy    int
	}
	synctest.Test(t, func(*testing.T) {
		s := sizer{limit: baseStreams}
		var waiting []time.Time
		var atEtcd []sent
		var etcdFreeAt time.Time
		for step := 1; step <= 10_000; step++ {
			time.Sleep(time.Millisecond)
			now := time.Now()
			for range l.perSecond / 1000 {
				waiting = append(waiting, now)
			}
			for len(atEtcd) > 0 && !atEtcd[0].due.After(now) {
				s.renewed(atEtcd[0].at, atEtcd[0].busy)
				s.served++
				atEtcd = atEtcd[1:]
			}
			for len(waiting) > 0 && len(atEtcd) < s.limit {
				wait, waiting = max(wait, now.Sub(waiting[0])), waiting[1:]
				etcdFreeAt = now.Add(max(0, etcdFreeAt.Sub(now)) + time.Second/time.Duration(l.capacity))
				atEtcd = append(atEtcd, sent{now, etcdFreeAt.Add(l.roundTrip), len(atEtcd) + 1})
			}
			if step%int(reviewInterval/time.Millisecond) == 0 {
				b := backlog{busy: len(atEtcd), waiting: len(waiting)}
				if len(waiting) > 0 {
					b.since = waiting[0]
				}
				s.review(b, func(time.Time) bool { return true })
				s.tally = tally{}
			}
			streams = max(streams, len(atEtcd))
		}
	})
	return streams, wait
}

func TestStreamsFollowTheDistanceToTheLeader(t *testing.T) {
	for _, roundTrip := range []time.Duration{0, 2, 10, 40, 200} {
		l := load{perSecond: 3000, capacity: 20_000, roundTrip: roundTrip * time.Millisecond}
		streams, wait := l.run(t)
		needed := int(l.roundTrip.Seconds() * float64(l.perSecond))
		require.LessOrEqual(t, streams, max(baseStreams, 2*maxGrowth*needed), l.roundTrip)
		require.Less(t, wait, 2*maxWait+2*l.roundTrip, l.roundTrip)
	}
}

func TestStreamsDoNotFollowABacklogThatEtcdHasNoTimeFor(t *testing.T) {
	streams, wait := load{perSecond: 4000, capacity: 2000, roundTrip: 2 * time.Millisecond}.run(t)
	require.Greater(t, wait, 4*time.Second, "thousands are waiting")
	require.LessOrEqual(t, streams, 512)
}
