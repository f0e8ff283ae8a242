package upstream

import (
	"context"
	"encoding/json"
	"errors"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"time"

	pb "go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/caddyetcd/caddy-etcd/internal/wake"
)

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
