package lease

import "time"

const (
	// baseStreams is how many streams a credential gets without any sign that it needs them.
	baseStreams = 16
	// maxWait is how long a holder may wait for a stream before there are more. etcd's shortest
	// lease leaves its client 0.8 s.
	maxWait = 300 * time.Millisecond
	// reviewInterval is between looks at a queue that has holders waiting, or extra streams.
	reviewInterval = 50 * time.Millisecond
	// maxGrowth is the most by which one look multiplies the streams.
	maxGrowth = 4
	// jitter is how much longer than usual a renewal may take for no reason at all.
	jitter = 50 * time.Millisecond
)

// A sizer says how many streams one queue may have busy.
//
// Holders wait for one of two reasons. The streams may be waiting too, for a distant leader or for
// expired leases, and then more streams serve more holders. Or etcd or the proxy is out of CPU, and
// then more streams only make each renewal slower, and in the end all of them. The time that a
// renewal takes tells the two apart: only in the second case does it rise with the streams. So the
// limit grows a step at a time, each step waits to see what the last one did, and the limit falls
// when renewals have become slower.
type sizer struct {
	limit int
	// usual is the time that a renewal takes when it does not wait for the queue's others.
	usual time.Duration
	// grewAt is when the limit last rose, and renewedAt when a lease was last renewed.
	grewAt, renewedAt time.Time
	// wasBehind is whether the last review found the streams too few to catch up.
	wasBehind bool
	tally
}

// A tally is what has happened since the last review.
type tally struct {
	// served counts batches that were answered.
	served int
	// timed counts the renewals that took together so long.
	timed int
	took  time.Duration
	// early is whether any of those was sent before the limit last rose.
	early bool
}

// renewed takes in the first reply to a batch, if that renewed its lease. busy is how many streams
// were busy when it was sent.
func (s *sizer) renewed(sentAt time.Time, busy int) {
	s.renewedAt = time.Now()
	took := s.renewedAt.Sub(sentAt)
	s.timed++
	s.took += took
	if busy <= baseStreams || took < s.usual {
		s.usual = took
	}
	s.early = s.early || sentAt.Before(s.grewAt)
}

// A backlog is the state of a queue at a review.
type backlog struct {
	busy, waiting int
	// since is when the first of the holders began to wait.
	since time.Time
}

// review sets the limit, and reports whether holders have to wait too long. servedSince says
// whether etcd has answered a probe since a time.
//
// Holders also wait after a pause of etcd's. So the streams must be too few to serve all who wait
// within half of maxWait, at two reviews running that saw replies, or through a long silence.
func (s *sizer) review(b backlog, servedSince func(time.Time) bool) (overdue bool) {
	servedInTime := s.served * int(maxWait/2/reviewInterval)
	behind := b.waiting > servedInTime
	overdue = behind && s.wasBehind && time.Since(b.since) > maxWait
	congested := s.took > time.Duration(s.timed)*(2*s.usual+jitter)
	switch {
	case congested || b.waiting <= s.served:
		s.limit = max(baseStreams, s.limit*3/4)
	case overdue && s.couldServeMore(b, servedSince):
		s.limit = min(maxGrowth*b.busy, 1+b.busy*b.waiting/max(1, servedInTime))
		s.grewAt = time.Now()
	}
	if s.served > 0 || !behind || s.silent() {
		s.wasBehind = behind
	}
	return overdue
}

func (s *sizer) silent() bool { return time.Since(s.renewedAt) > maxWait }

// couldServeMore reports whether etcd has answered since the limit last rose. Without a leader,
// more streams would only wait too.
func (s *sizer) couldServeMore(b backlog, servedSince func(time.Time) bool) bool {
	if !s.silent() {
		return s.timed > 0 && !s.early
	}
	if s.grewAt.After(b.since) {
		return servedSince(s.grewAt)
	}
	return servedSince(b.since)
}
