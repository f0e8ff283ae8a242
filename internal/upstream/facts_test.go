package upstream

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	pb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"go.etcd.io/etcd/api/v3/version"
	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/protobuf/proto"
)

// A fakeConn answers each unary call with a function.
type fakeConn struct {
	grpc.ClientConnInterface
	answer func(ctx context.Context, method string) (proto.Message, error)
}

func (c fakeConn) Invoke(ctx context.Context, method string, _, resp any, _ ...grpc.CallOption) error {
	reply, err := c.answer(ctx, method)
	if err == nil {
		proto.Merge(resp.(proto.Message), reply)
	}
	return err
}

// A fakeMember is a factSource.
type fakeMember struct {
	// anonymous is its answer to a read with no credential.
	anonymous error
	// status is nil if that is only for root.
	status       *pb.StatusResponse
	pages        map[string]string
	frozen, gone bool
	// calls has the metadata of each.
	calls []metadata.MD
}

func (m *fakeMember) Callers() grpc.ClientConnInterface { return fakeConn{answer: m.answer} }
func (m *fakeMember) Own() grpc.ClientConnInterface     { return m.Callers() }
func (m *fakeMember) hasMember() bool                   { return !m.gone }

func (m *fakeMember) Fault() error {
	if m.gone {
		return errNotReached
	}
	return nil
}

func (m *fakeMember) answer(ctx context.Context, method string) (proto.Message, error) {
	md, _ := metadata.FromOutgoingContext(ctx)
	m.calls = append(m.calls, md)
	switch {
	case m.frozen:
		<-ctx.Done()
		return nil, ctx.Err()
	case method == pb.KV_Range_FullMethodName:
		return nil, m.anonymous
	case method == pb.Maintenance_Status_FullMethodName && m.status != nil:
		return m.status, nil
	}
	return nil, rpctypes.ErrGRPCPermissionDenied
}

func (m *fakeMember) page(_ context.Context, path string, _ []string) ([]byte, error) {
	body, found := m.pages[path]
	if !found {
		return nil, errors.New("no such page")
	}
	return []byte(body), nil
}

func TestAuthIsOffOnlyIfAnAnonymousCallerMayReadEverything(t *testing.T) {
	for answer, want := range map[error]AuthMode{
		rpctypes.ErrGRPCFutureRev:        AuthOff,
		rpctypes.ErrGRPCUserEmpty:        AuthOn,
		rpctypes.ErrGRPCPermissionDenied: AuthOn,
		ErrUnreachable:                   AuthUnknown,
	} {
		m := &fakeMember{anonymous: answer}
		f := &facts{source: m}
		require.Equal(t, want, f.AskAuth(ByToken("of the caller").On(t.Context())), answer)
		require.Equal(t, want == AuthOff, !f.AuthOffAt().IsZero(), answer)
		require.Empty(t, m.calls[0], "the question is anonymous")
	}
}

func TestAnAnswerAboutAuthIsSharedUntilItIsOldOrContradicted(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := &fakeMember{anonymous: rpctypes.ErrGRPCFutureRev}
		f := &facts{source: m}
		require.Equal(t, AuthOff, f.Auth(t.Context(), time.Second))
		m.anonymous = rpctypes.ErrGRPCUserEmpty
		require.Equal(t, AuthOff, f.Auth(t.Context(), time.Second))
		require.Len(t, m.calls, 1)

		require.True(t, f.AuthEnabled(t.Context()))
		require.Equal(t, AuthOn, f.Auth(t.Context(), time.Second))
		f.RecallAuthOff(time.Now())
		require.Zero(t, f.AuthOffAt())

		m.frozen = true
		time.Sleep(time.Second)
		require.Equal(t, AuthUnknown, f.Auth(t.Context(), time.Second))
	})
}

func TestTheReleaseIsAskedForAgainOnlyWhenItIsOld(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := &fakeMember{gone: true, status: &pb.StatusResponse{Version: "3.5.9"}}
		f := &facts{source: m}
		require.False(t, f.ReleaseBefore(version.V3_6), "an etcd that has never told is new")
		m.gone = false
		require.True(t, f.ReleaseBefore(version.V3_6))
		m.status.Version = "3.6.0-rc.1"
		require.True(t, f.ReleaseBefore(version.V3_6))
		time.Sleep(releaseLife)
		require.False(t, f.ReleaseBefore(version.V3_6))
	})
}

func TestAFrozenEtcdDelaysOneCallBrieflyAndKeepsItsRelease(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		m := &fakeMember{status: &pb.StatusResponse{Version: "3.5.9"}}
		f := &facts{source: m}
		f.ReleaseBefore(version.V3_6)
		time.Sleep(releaseLife)

		m.frozen = true
		start := time.Now()
		var asker sync.WaitGroup
		asker.Go(func() { f.ReleaseBefore(version.V3_6) })
		synctest.Wait()
		require.True(t, f.ReleaseBefore(version.V3_6))
		require.Zero(t, time.Since(start), "a call that comes during the question")
		asker.Wait()
		require.True(t, f.ReleaseBefore(version.V3_6))
		require.Equal(t, refreshWait, time.Since(start))
	})
}

func TestStatusAndTheVersionPageStandInForEachOther(t *testing.T) {
	const page = `{"etcdserver":"3.5.9","etcdcluster":"3.5.0"}`
	for name, m := range map[string]*fakeMember{
		"Status is for root": {pages: map[string]string{"/version": page}},
		"there are no pages": {status: &pb.StatusResponse{Version: "3.5.9"}},
	} {
		f := &facts{source: m}
		require.Equal(t, "3.5.9", f.ServerVersion(t.Context()), name)
		body, err := f.VersionPage(t.Context(), nil)
		require.NoError(t, err, name)
		require.Equal(t, page, string(body), name)
	}
}

func TestAlarmsComeFromStatusOrThePageAndGoWithTheMember(t *testing.T) {
	m := &fakeMember{status: &pb.StatusResponse{Errors: []string{"etcdserver: no leader", "memberID:7  alarm:CORRUPT"}}}
	f := &facts{source: m}
	require.NoError(t, f.askAlarms(t.Context()))
	require.Equal(t, []Alarm{{7, "CORRUPT"}}, f.Alarms())

	m.status, m.pages = nil, map[string]string{
		"/health?serializable=true":                 `{"health":"false","reason":"ALARM NOSPACE"}`,
		"/health?exclude=NOSPACE&serializable=true": `{"health":"true"}`,
	}
	require.NoError(t, f.askAlarms(t.Context()))
	require.Equal(t, []Alarm{{Type: "NOSPACE"}}, f.Alarms())

	m.gone = true
	require.ErrorIs(t, f.askAlarms(t.Context()), ErrUnreachable)
	require.Empty(t, f.Alarms())
}
