package mirror

import (
	"errors"
	"time"
)

const (
	// minBacklog is the number of revisions that etcd replays in a second at best. Fewer
	// are never worth a seeding.
	minBacklog = 10_000
	// minTrial is the least time for which a replay is watched. etcd sends it in bursts.
	minTrial = 500 * time.Millisecond
	// replayInterval is between reads of the head while the mirror is that far behind.
	replayInterval = 250 * time.Millisecond

	// dearSeeding is the least that a seeding is reckoned to take where it costs more than time: it
	// loses history that etcd has compacted, or downloads what mirror_keep was to spare. Under a prefix
	// it would wait for the same scan of etcd's history as the replay does.
	dearSeeding = 2 * time.Minute

	// A seeding's speed is reckoned as if it had also moved assumedBytes in assumedTime,
	// as a small one says little about a large one.
	assumedBytes = 4 << 20
	assumedTime  = 100 * time.Millisecond
)

// errOutrun marks a mirror that is so far behind that seeding is the quicker way back.
var errOutrun = errors.New("seeding again is quicker than replaying what the mirror lacks")

// seedSpeed returns the bytes a second to expect of a seeding, given the last one.
func seedSpeed(bytes int64, took time.Duration) float64 {
	return float64(bytes+assumedBytes) / (took + assumedTime).Seconds()
}

// A replay is of a long backlog. etcd reads the whole backlog again for each
// thousand revisions that it sends, so under load a replay may gain little or nothing.
//
// The replay is given half of the time that a seeding would take. If at that pace it then
// needs longer than a seeding, it is given up. So a wrong guess either way costs a small
// multiple of the better choice.
type replay struct {
	began    time.Time
	backlog  int64
	seedTime time.Duration
}

// lost reports whether to give up, now that the backlog is this.
func (r *replay) lost(now time.Time, backlog int64) bool {
	elapsed := now.Sub(r.began)
	if elapsed < max(minTrial, r.seedTime/2) {
		return false
	}
	gainedEachSecond := float64(r.backlog-backlog) / elapsed.Seconds()
	return gainedEachSecond*r.seedTime.Seconds() < float64(backlog)
}

// weighSeeding returns errOutrun if seeding is the quicker way through a backlog.
func (s *session) weighSeeding(backlog int64) error {
	now := time.Now()
	switch {
	case backlog < s.pacing.minBacklog || now.Sub(s.pacing.outrunAt) < maxReseedDelay:
		s.replay = nil
	case s.replay == nil:
		if size, err := s.etcdSize(); err == nil {
			s.replay = &replay{now, backlog, time.Duration(float64(size) / s.pacing.seedSpeed * float64(time.Second))}
			starting := s.settings.Load().Keep && !s.isLive()
			if starting || s.prefix != "" || s.readable.Load().outlastsEtcd() {
				s.replay.seedTime = max(s.replay.seedTime, dearSeeding)
			}
		}
	case s.replay.lost(now, backlog):
		s.pacing.outrunAt = now
		return errOutrun
	}
	return nil
}
