package tokens

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/connectivity"

	"github.com/caddyetcd/caddy-etcd/internal/contain"
	"github.com/caddyetcd/caddy-etcd/internal/upstream"
)

const (
	// probeTimeout is for a member that is slow.
	probeTimeout = 15 * time.Second
	// wrongMemberRest spares the log of a member that answers at another's URL.
	wrongMemberRest = time.Minute
)

var errWrongMember = errors.New("another member answers there")

// Reach says how to get to other members' client ports.
type Reach struct {
	TLS upstream.TLS
	// TLSOnly keeps probes off plain TCP.
	TLSOnly bool
	// Endpoints are asked if no member answers at the URL that it advertises.
	Endpoints []upstream.Endpoint
}

// A survey is the last answer of each member, about one signer.
//
// An answer outlives its member's death, so a verdict does not turn when a member
// is away. And since tokens change only with a restart, a member that agrees is not
// asked again while its connection lasts: etcd logs a warning for each bad token.
type survey struct {
	signer Signer
	// self is the ID of the member that is being judged, if there is one yet.
	self uint64
	// witnesses is by member ID. 0 is whoever answered at Reach.Endpoints.
	witnesses map[uint64]*witness
}

type witness struct {
	// last is nil until the member has answered.
	last *answer
	// conn is the connection on which it answered. It is nil, and failure says why,
	// if the latest probe failed.
	conn    *grpc.ClientConn
	failure error
	// restUntil is when it may be asked again.
	restUntil time.Time
}

func newSurvey(signer Signer, self uint64) *survey {
	return &survey{signer: signer, self: self, witnesses: map[uint64]*witness{}}
}

// refresh brings the survey up to date with voters, of which none is itself.
func (s *survey) refresh(ctx context.Context, reach Reach, voters []*pb.Member) {
	for id := range s.witnesses {
		gone := !slices.ContainsFunc(voters, func(m *pb.Member) bool { return m.ID == id })
		if gone && id != 0 {
			s.forget(id)
		}
	}
	var probes contain.Group
	for _, m := range voters {
		w := s.witness(m.ID)
		probes.Go(func() { s.ask(ctx, reach, w, m, parseURLs(m.ClientURLs)) })
	}
	probes.Wait()
	if slices.ContainsFunc(voters, func(m *pb.Member) bool { return s.witnesses[m.ID].last != nil }) || len(voters) == 0 {
		s.forget(0)
	} else if len(reach.Endpoints) > 0 {
		s.ask(ctx, reach, s.witness(0), &pb.Member{Name: "the endpoints"}, reach.Endpoints)
	}
}

func parseURLs(urls []string) (endpoints []upstream.Endpoint) {
	for _, url := range urls {
		if e, err := upstream.ParseEndpoint(url, false); err == nil {
			endpoints = append(endpoints, e)
		}
	}
	return endpoints
}

// ask probes m at the first of its endpoints that answers. It changes only w.
func (s *survey) ask(ctx context.Context, reach Reach, w *witness, m *pb.Member, endpoints []upstream.Endpoint) {
	if w.conn != nil && w.last.same && w.conn.GetState() == connectivity.Ready {
		return
	}
	if time.Now().Before(w.restUntil) {
		return
	}
	w.hangUp()
	w.failure = fmt.Errorf("%s has no client URL", m.Name)
	for _, e := range endpoints {
		conn, a, err := s.probeAt(ctx, reach, e, m.ID)
		if err == nil {
			a.id, a.name = m.ID, m.Name
			w.last, w.conn, w.failure = &a, conn, nil
			return
		}
		if w.failure = fmt.Errorf("%s: %w", e, err); errors.Is(err, errAuthOff) {
			return
		}
	}
	if errors.Is(w.failure, errWrongMember) && m.ID != 0 {
		w.restUntil = time.Now().Add(wrongMemberRest)
	}
}

// probeAt leaves the connection open if it succeeds. id is the member to expect, or 0.
func (s *survey) probeAt(ctx context.Context, reach Reach, e upstream.Endpoint, id uint64) (*grpc.ClientConn, answer, error) {
	conn, err := reach.dial(e)
	if err != nil {
		return nil, answer{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, probeTimeout)
	defer cancel()
	a, err := probe(ctx, conn, s.signer)
	if err == nil && a.id != 0 && (a.id == s.self || id != 0 && a.id != id) {
		err = errWrongMember
	}
	if err != nil {
		_ = conn.Close()
		return nil, answer{}, err
	}
	return conn, a, nil
}

// dial returns a connection that, once broken, stays idle until the next call.
func (r Reach) dial(e upstream.Endpoint) (*grpc.ClientConn, error) {
	if r.TLSOnly && !e.TLS && e.Network != "unix" {
		return nil, errors.New("the proxy reaches its cluster over TLS, and this address has none")
	}
	return upstream.Dial(e, r.TLS)
}

func (s *survey) answers() (answers []answer) {
	for _, w := range s.witnesses {
		if w.last != nil {
			answers = append(answers, *w.last)
		}
	}
	return answers
}

// servingOtherwise counts the members that have just been seen to serve clients,
// with other tokens.
func (s *survey) servingOtherwise() (count int) {
	for _, w := range s.witnesses {
		if w.conn != nil && !w.last.same && !w.last.refused {
			count++
		}
	}
	return count
}

// failure is why members gave no answer to the latest refresh.
func (s *survey) failure() (err error) {
	for _, id := range slices.Sorted(maps.Keys(s.witnesses)) {
		err = errors.Join(err, s.witnesses[id].failure)
	}
	return err
}

func (s *survey) witness(id uint64) *witness {
	if s.witnesses[id] == nil {
		s.witnesses[id] = new(witness)
	}
	return s.witnesses[id]
}

func (s *survey) forget(id uint64) {
	if w := s.witnesses[id]; w != nil {
		w.hangUp()
		delete(s.witnesses, id)
	}
}

func (s *survey) close() {
	for id := range s.witnesses {
		s.forget(id)
	}
}

func (w *witness) hangUp() {
	if w.conn != nil {
		_ = w.conn.Close()
		w.conn = nil
	}
}

// Compare says why a member with these options must not join voters, or returns
// nil. With auth off there is nothing to compare yet.
func Compare(ctx context.Context, options Options, reach Reach, voters []*pb.Member) error {
	signer, err := options.Load()
	if err != nil {
		return err
	}
	s := newSurvey(signer, 0)
	defer s.close()
	s.refresh(ctx, reach, voters)
	if answers := s.answers(); len(answers) > 0 {
		return judge(signer, answers)
	}
	if err := s.failure(); !errors.Is(err, errAuthOff) {
		return fmt.Errorf("no voter answers at its client URL, so auth_token cannot be compared with the cluster's: %w", err)
	}
	return nil
}
