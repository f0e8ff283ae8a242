package upstream

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/coreos/go-semver/semver"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/api/v3/version"
	"google.golang.org/grpc"

	"github.com/caddyetcd/caddy-etcd/internal/keyspace"
	"github.com/caddyetcd/caddy-etcd/internal/recent"
	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

const (
	// questionTimeout bounds a question that a member answers by itself.
	questionTimeout = 2 * time.Second
	// refreshWait is how long a caller waits for news, if it has an older answer to fall back on.
	refreshWait = 250 * time.Millisecond
	// releaseLife is how long a release is used before etcd is asked again.
	releaseLife = time.Second
)

// A factSource is the way to the member in use.
type factSource interface {
	Callers() grpc.ClientConnInterface
	Own() grpc.ClientConnInterface
	Fault() error
	// hasMember reports whether one answers, however badly.
	hasMember() bool
	page(ctx context.Context, path string, via []string) ([]byte, error)
}

// facts is what the proxy knows of the cluster: whether auth is on, its release, and its alarms.
//
// Each fact has one question, which needs no quorum. A caller either asks it afresh, or shares an
// answer that is recent enough for it. Only alarms are polled, so the other facts cost etcd nothing
// while nobody needs them. No lock is held during a question.
type facts struct {
	source factSource

	authCheck recent.Answer[AuthMode]
	// auth is the last AuthMode other than AuthUnknown, whoever asked.
	auth atomic.Int32
	// authOffAt is nil until anything is known of that.
	authOffAt atomic.Pointer[time.Time]

	releaseCheck recent.Answer[error]
	// release is nil until etcd has told it. It has no patch, so that 3.6.0-rc.1 is not before 3.6.
	release atomic.Pointer[semver.Version]

	alarmCheck recent.Answer[error]
	alarms     atomic.Pointer[[]Alarm]
	// statusRefused is whether the last question for alarms was. alarmCallAt belongs to alarmCheck.
	statusRefused atomic.Bool
	alarmCallAt   time.Time
}

// An AuthMode is whether etcd has auth on.
type AuthMode int32

// The mode is unknown if etcd does not answer.
const (
	AuthUnknown AuthMode = iota
	AuthOff
	AuthOn
)

// AskAuth asks afresh, and waits out a failover. It takes auth to be off only if etcd would let a
// caller with no credential read every key.
func (f *facts) AskAuth(ctx context.Context) AuthMode {
	lowest := []byte(keyspace.Lowest)
	everything := &pb.RangeRequest{Key: lowest, RangeEnd: lowest, Revision: ImpossibleRevision, CountOnly: true, Serializable: true}
	_, err := pb.NewKVClient(f.source.Callers()).Range(Credential{}.On(ctx), everything)
	switch {
	case err == nil, Is(err, rpctypes.ErrGRPCFutureRev):
		f.authOffAt.Store(new(time.Now()))
		f.auth.Store(int32(AuthOff))
		return AuthOff
	case Denied(err):
		f.ForgetAuthOff()
		f.auth.Store(int32(AuthOn))
		return AuthOn
	}
	return AuthUnknown
}

// Auth is AskAuth for a caller that can do with an answer up to maxAge old.
func (f *facts) Auth(ctx context.Context, maxAge time.Duration) AuthMode {
	mode, _ := f.authCheck.Get(ctx, maxAge, func(ctx context.Context) AuthMode { // An error leaves it unknown.
		ctx, cancel := context.WithTimeout(ctx, questionTimeout)
		defer cancel()
		return f.AskAuth(ctx)
	})
	if mode == AuthUnknown {
		return mode
	}
	return AuthMode(f.auth.Load())
}

// AuthEnabled is AskAuth for a caller that does not wait for a member. It is false if there is none.
func (f *facts) AuthEnabled(ctx context.Context) bool {
	return f.source.hasMember() && f.AskAuth(ctx) == AuthOn
}

// AuthOffAt is when auth was last found off, or zero if it may have been turned on since.
func (f *facts) AuthOffAt() time.Time { return *cmp.Or(f.authOffAt.Load(), new(time.Time)) }

// ForgetAuthOff is for any sign that auth is on.
func (f *facts) ForgetAuthOff() { f.authOffAt.Store(new(time.Time)) }

// RecallAuthOff gives AuthOffAt its value from before a restart, unless it has had another since.
func (f *facts) RecallAuthOff(at time.Time) { f.authOffAt.CompareAndSwap(nil, &at) }

// Status asks the member in use afresh. Some releases show it only to root.
func (f *facts) Status(ctx context.Context) (*pb.StatusResponse, error) {
	return askStatus(ctx, f.source.Own())
}

func askStatus(ctx context.Context, own grpc.ClientConnInterface) (*pb.StatusResponse, error) {
	return pb.NewMaintenanceClient(own).Status(withoutLeader(ctx), &pb.StatusRequest{})
}

// promptStatus is Status for a caller that waits neither for a member nor for a late answer.
func (f *facts) promptStatus(ctx context.Context) (*pb.StatusResponse, error) {
	if !f.source.hasMember() {
		return nil, ErrUnreachable
	}
	ctx, cancel := context.WithTimeout(ctx, questionTimeout)
	defer cancel()
	return f.Status(ctx)
}

// ReleaseBefore reports whether etcd is older than a release, such as 3.6. An etcd that has never
// told its version is taken to be new.
//
// The call that finds the answer too old asks etcd, so the first call after an upgrade already sees
// it. Calls that come meanwhile go on with the last answer, and wait only if there is none.
func (f *facts) ReleaseBefore(release semver.Version) bool {
	fault := f.source.Fault()
	answers := fault == nil || errors.Is(fault, rpctypes.ErrNoLeader)
	if answers && (f.release.Load() == nil || !f.releaseCheck.Pending()) {
		_, _ = f.releaseCheck.Get(context.Background(), releaseLife, f.askRelease) // A failure keeps the last answer.
	}
	known := f.release.Load()
	return known != nil && known.LessThan(release)
}

func (f *facts) askRelease(ctx context.Context) error {
	wait := refreshWait
	if f.release.Load() == nil {
		wait = questionTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, wait)
	defer cancel()
	full, err := semver.NewVersion(f.ServerVersion(ctx))
	if err == nil {
		f.release.Store(&semver.Version{Major: full.Major, Minor: full.Minor})
	}
	return err
}

// versions is the body of /version. Before 3.6, it has no storage version.
type versions struct {
	Server  string `json:"etcdserver"`
	Cluster string `json:"etcdcluster"`
	Storage string `json:"storage,omitempty"`
}

// ServerVersion asks afresh, and is empty if etcd does not tell. It prefers Status, which needs no
// new connection and so reaches the member in use. /version needs no login.
func (f *facts) ServerVersion(ctx context.Context) string {
	if status, err := f.Status(ctx); err == nil {
		return status.Version
	}
	var shown versions
	if page, err := f.source.page(ctx, "/version", nil); err == nil {
		_ = json.Unmarshal(page, &shown) // Another page says nothing.
	}
	return shown.Server
}

// VersionPage returns the body of /version, for a request that has passed the proxies in via. For an
// upstream that has no such page, as grpc-proxy, it makes one: Vault and Patroni do not start without.
func (f *facts) VersionPage(ctx context.Context, via []string) ([]byte, error) {
	page, err := f.source.page(ctx, "/version", via)
	if err == nil || f.source.Fault() != nil {
		return page, err
	}
	status, err := f.promptStatus(ctx)
	if err != nil {
		return nil, err
	}
	return json.Marshal(versions{status.Version, version.Cluster(status.Version) + ".0", status.StorageVersion})
}

// Alarms are read from Status, which a member answers by itself. Some releases show that only to
// root, but their /health names an alarm to anybody. The Alarm call is the last resort: it goes
// through raft, so it needs a quorum, and writes to every member's log.
const (
	alarmInterval = time.Second
	// pageInterval stands in for alarmInterval while Status is refused, as a page takes a new connection.
	pageInterval = 10 * time.Second
	// alarmCallGap is the least time between two Alarm calls.
	alarmCallGap = 5 * time.Second
)

// An Alarm is one that a member has raised. It holds for the whole cluster.
type Alarm struct {
	// Member is 0 if etcd does not say.
	Member uint64
	// Type is NOSPACE or CORRUPT.
	Type string
}

// Alarms returns those that were last read. While no member answers, there are none.
func (f *facts) Alarms() []Alarm {
	if alarms := f.alarms.Load(); alarms != nil {
		return *alarms
	}
	return nil
}

// CheckAlarms brings Alarms up to date, if etcd is prompt. Callers that come together share one question.
func (f *facts) CheckAlarms(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, refreshWait)
	defer cancel()
	_, _ = f.alarmCheck.Get(ctx, 0, f.askAlarms) // A failure keeps the last answer.
}

func (f *facts) pollAlarms(ctx context.Context) {
	for interval := alarmInterval; wake.Sleep(ctx, interval); {
		f.CheckAlarms(ctx)
		interval = alarmInterval
		if f.statusRefused.Load() {
			interval = pageInterval
		}
	}
}

// askAlarms runs once at a time.
func (f *facts) askAlarms(ctx context.Context) error {
	if !f.source.hasMember() {
		f.alarms.Store(nil)
		return ErrUnreachable
	}
	status, err := f.promptStatus(ctx)
	f.statusRefused.Store(Denied(err))
	if !Denied(err) {
		if err == nil {
			f.alarms.Store(new(alarmsIn(status)))
		}
		return err
	}

	alarms, err := f.alarmsOnPage(ctx)
	if err != nil && time.Since(f.alarmCallAt) >= alarmCallGap {
		f.alarmCallAt = time.Now()
		alarms, err = f.listAlarms(ctx)
	}
	if err == nil {
		f.alarms.Store(&alarms)
	}
	return err
}

// alarmsOnPage reads /health, which names the first alarm that the query does not exclude.
func (f *facts) alarmsOnPage(ctx context.Context) (alarms []Alarm, _ error) {
	ctx, cancel := context.WithTimeout(ctx, questionTimeout)
	defer cancel()
	query := url.Values{"serializable": {"true"}}
	for range pb.AlarmType_name {
		body, err := f.source.page(ctx, "/health?"+query.Encode(), nil)
		var answer struct{ Health, Reason string }
		_ = json.Unmarshal(body, &answer) // Another page says nothing.
		if answer.Health == "true" {
			return alarms, nil
		}
		name, isAlarm := strings.CutPrefix(answer.Reason, "ALARM ")
		if !isAlarm {
			return nil, errors.Join(errNoAlarmPage, err)
		}
		alarms = append(alarms, Alarm{Type: name})
		query.Add("exclude", name)
	}
	return nil, errNoAlarmPage
}

var errNoAlarmPage = errors.New("/health does not say which alarms there are")

func (f *facts) listAlarms(ctx context.Context) (alarms []Alarm, _ error) {
	ctx, cancel := context.WithTimeout(ctx, questionTimeout)
	defer cancel()
	resp, err := pb.NewMaintenanceClient(f.source.Own()).Alarm(ctx, &pb.AlarmRequest{Action: pb.AlarmRequest_GET})
	for _, a := range resp.GetAlarms() {
		alarms = append(alarms, Alarm{a.MemberID, a.Alarm.String()})
	}
	return alarms, err
}

// alarmText is an AlarmMember in protobuf's text format, whose spacing varies.
var alarmText = regexp.MustCompile(`^(?:memberID:(\d+)\W+)?alarm:(\w+)`)

func alarmsIn(status *pb.StatusResponse) (alarms []Alarm) {
	for _, text := range status.Errors {
		if found := alarmText.FindStringSubmatch(text); found != nil {
			member, _ := strconv.ParseUint(found[1], 10, 64)
			alarms = append(alarms, Alarm{member, found[2]})
		}
	}
	return alarms
}
